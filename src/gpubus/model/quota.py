"""What a user is told when a snapshot does not fit, by the client or by the Store."""

from gpubus.model.units import format_size


def over_quota(needed_bytes: int, used_bytes: int, quota_bytes: int) -> str:
    return (
        f"the snapshot needs {format_size(needed_bytes)} more in the Store, where yours hold "
        f"{format_size(used_bytes)} of a quota of {format_size(quota_bytes)}.\n"
        "Free those of ended jobs with `gpubus prune`, or have the admin raise quota under [store]."
    )
