"""Jobs that declare the same port are kept apart where the cluster has room for that."""

from gpubus.messages.specs import PortMapping


def test_a_job_avoids_a_host_where_its_port_is_taken_but_does_not_wait_for_another(new_bench):
    bench = new_bench(placement="pack")
    bench.beacon("small", 6)
    bench.beacon("large", 8)

    def host_of_a_job_with(port):
        return bench.show(bench.submit(ports=(PortMapping(port=port),))).leases[0].host

    hosts = [host_of_a_job_with(port) for port in (0, 0, 6006, 8888, 6006, 6006)]
    assert hosts == ["small", "small", "small", "small", "large", "small"]
