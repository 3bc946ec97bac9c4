"""The benchmark's models, workloads, floor and measurements. `hfaccel bench` runs them."""
