"""Starts Ray, and runs a command as its client. So the workers inherit nothing from that command."""

import os
import subprocess
import sys

import ray

address = ray.init(include_dashboard=False).address_info["gcs_address"]
sys.exit(subprocess.call(sys.argv[1:], env={**os.environ, "RAY_ADDRESS": address}))
