import pools
import ray

ray.init(num_cpus=1, include_dashboard=False, log_to_driver=False, object_store_memory=100 << 20)
print(ray.get(ray.remote(pools.counts).remote("numpy")))
ray.shutdown()
