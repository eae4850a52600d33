"""vLLM's CPU platform, made to choose back ends, block sizes and scheduling as it does on a GPU."""

from vllm.platforms import cpu, interface


class Platform(cpu.CpuPlatform):
    update_block_size_for_backend = classmethod(interface.Platform.update_block_size_for_backend.__func__)

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        backend = selected_backend.get_class()
        if reasons := backend.validate_configuration(device_capability=None, **attn_selector_config._asdict()):
            raise ValueError(f"{selected_backend} is not valid: {reasons}")
        return selected_backend.get_path()

    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = "cpu_worker.Worker"
        config.compilation_config.custom_ops = ["none"]
        wanted = config.scheduler_config.async_scheduling
        super().check_and_update_config(config)
        config.scheduler_config.async_scheduling = wanted
