import torch
from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """Honour the selection and check it, as the GPU platforms do."""
        faults = selected_backend.get_class().validate_configuration(
            device_capability=None, **attn_selector_config._asdict()
        )
        if faults:
            raise ValueError(faults)
        return selected_backend.get_path()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        super().check_and_update_config(vllm_config)
        if vllm_config.model_config is not None and vllm_config.model_config.is_hybrid:
            import cpu_platform.recurrent  # noqa: F401

    @classmethod
    def import_kernels(cls):
        torch.ops._C.init_cpu_memory_env = lambda *_: None
