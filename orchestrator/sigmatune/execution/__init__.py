"""Running commands on a site: its schedulers, launchers and Parsl executors."""
