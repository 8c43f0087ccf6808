"""Asks for an object store of 10 GiB. Ray puts one of up to 10 GB on disk if /dev/shm is too small."""

import ray

ray.init(object_store_memory=10 * 2**30, _memory=2**30, num_cpus=1, include_dashboard=False)
assert len(ray.get(ray.put(bytes(2**20)))) == 2**20
