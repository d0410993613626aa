bus10: exec gpubus serve bus --name bus10 --scenario examples/two-vlans.toml
bus20: exec gpubus serve bus --name bus20 --scenario examples/two-vlans.toml
router0: exec gpubus serve router --name router0 --scenario examples/two-vlans.toml
scheduler: exec gpubus serve scheduler --scenario examples/two-vlans.toml
host0: exec gpubus serve host --name host0 --scenario examples/two-vlans.toml
host1: exec gpubus serve host --name host1 --scenario examples/two-vlans.toml
client0: exec gpubus serve client --name client0 --scenario examples/two-vlans.toml
client1: exec gpubus serve client --name client1 --scenario examples/two-vlans.toml
