from unittest import mock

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
        """A CPU's own MLA backend has one block size, and neither chunks nor cached prefixes."""
        from vllm.config import ModelConfig

        model = vllm_config.model_config
        with mock.patch.object(ModelConfig, "use_mla", False):
            super().check_and_update_config(vllm_config)
        if model is not None and hasattr(model.hf_config, "index_topk"):
            import cpu_platform.indexer
        if model is not None and model.is_hybrid:
            import cpu_platform.recurrent  # noqa: F401

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config):
        """Honour the choice, as the GPU platforms do."""
        from vllm.config import get_current_vllm_config

        import cpu_platform.latent  # noqa: F401

        return get_current_vllm_config().attention_config.mla_prefill_backend.get_class()

    @classmethod
    def import_kernels(cls):
        torch.ops._C.init_cpu_memory_env = lambda *_: None
