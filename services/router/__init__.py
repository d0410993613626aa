"""The Router: carries frames from one VLAN to another."""
