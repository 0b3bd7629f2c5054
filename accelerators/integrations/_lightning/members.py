"""Every member of Lightning that the adapters replace, and every private one that they use. Checked at import."""

from __future__ import annotations

from accelerators.upstream import Private, require

from .upstream import fabric, pl

_CONNECTOR = f"{pl.__name__}.trainer.connectors.accelerator_connector:_AcceleratorConnector"
_SIGNALS = f"{pl.__name__}.trainer.connectors.signal_connector:_SignalConnector"
_DATA = f"{pl.__name__}.trainer.connectors.data_connector:_DataConnector"
_EPOCH_LOOP = f"{pl.__name__}.loops.training_epoch_loop:_TrainingEpochLoop"

# sharding.py puts its own function in this one's place on a sharded module, so that each call goes through the root.
require("torch", [Private("torch.nn:Module._wrapped_call_impl", uses=("_call_impl",))])

TRAINER = (
    # connector.py
    Private(f"{_CONNECTOR}.__init__", uses=("_check_config_and_set_final_flags",)),
    Private(f"{_CONNECTOR}._check_config_and_set_final_flags"),
    Private(f"{_CONNECTOR}._choose_gpu_accelerator_backend"),
    Private(f"{fabric.__name__}.connector:_convert_precision_to_unified_args"),
    # collectives.py
    Private(f"{fabric.__name__}.utilities.apply_func:convert_to_tensors", uses=("CONVERSION_DTYPES",)),
    # trainer_strategy.py
    Private(f"{_CONNECTOR}._lazy_init_strategy", uses=("_configure_launcher", "_layer_sync")),
    Private(f"{pl.__name__}.strategies:DDPStrategy._configure_launcher"),
    Private(f"{pl.__name__}.strategies:Strategy.checkpoint_io", uses=("_checkpoint_io",)),
    Private(f"{pl.__name__}.plugins:Precision._wrap_closure"),
    Private(f"{pl.__name__}.plugins:Precision.clip_gradients", uses=("clip_grad_by_norm",)),
    # trainer.py
    Private(f"{pl.__name__}:LightningModule.all_gather"),
    Private(f"{pl.__name__}.core.hooks:DataHooks.transfer_batch_to_device"),
    Private(f"{pl.__name__}:Trainer.__init__", uses=("_log_device_info", "_signal_connector", "_data_connector")),
    Private(f"{_DATA}._prepare_dataloader", uses=("_resolve_sampler", "_requires_distributed_sampler")),
    Private(f"{pl.__name__}.trainer.setup:_log_device_info"),
    Private(f"{_CONNECTOR}.is_distributed"),
    Private(f"{pl.__name__}.core.saving:_load_from_checkpoint", uses=("_default_map_location",)),
    Private(f"{pl.__name__}.loops.utilities:_no_grad_context", uses=("inference_mode",)),
    Private(
        f"{_SIGNALS}.register_signal_handlers",
        uses=("_sigterm_notifier_fn", "_slurm_sigusr_handler_fn", "received_sigterm"),
    ),
    Private(f"{_EPOCH_LOOP}.advance", uses=("_broadcast_sigterm_tensor",), since="2.5.2"),
    Private(f"{_EPOCH_LOOP}.run", uses=("advance",), before="2.5.2"),
)

FABRIC = (
    # connector.py
    Private(f"{fabric.__name__}.connector:_Connector.__init__", uses=("_check_config_and_set_final_flags",)),
    Private(f"{fabric.__name__}.connector:_Connector._check_config_and_set_final_flags"),
    Private(f"{fabric.__name__}.connector:_Connector._choose_gpu_accelerator_backend"),
    Private(f"{fabric.__name__}.connector:_convert_precision_to_unified_args"),
    # collectives.py
    Private(f"{fabric.__name__}.utilities.apply_func:convert_to_tensors", uses=("CONVERSION_DTYPES",)),
    # ../fabric.py
    Private(f"{fabric.__name__}.connector:_Connector._lazy_init_strategy", uses=("_configure_launcher",)),
    Private(f"{fabric.__name__}.strategies:DDPStrategy._configure_launcher"),
    Private(f"{fabric.__name__}.strategies:Strategy.checkpoint_io", uses=("_checkpoint_io",)),
    Private(f"{fabric.__name__}.strategies:Strategy._convert_stateful_objects_in_state"),
    Private(f"{fabric.__name__}:Fabric.no_backward_sync", uses=("_backward_sync_control", "no_backward_sync")),
    # fabric.py
    Private(f"{fabric.__name__}.wrappers:_FabricDataLoader.__init__", uses=("_dataloader",)),
    Private(f"{fabric.__name__}:Fabric._validate_launched", uses=("_launched",)),
    Private(f"{fabric.__name__}:Fabric._move_model_to_device"),
    Private(f"{fabric.__name__}:Fabric.setup", uses=("_move_model_to_device",)),
    Private(f"{fabric.__name__}:Fabric.setup_module", uses=("_move_model_to_device",)),
    Private(f"{fabric.__name__}:Fabric.setup_dataloaders"),
    Private(f"{fabric.__name__}:Fabric._requires_distributed_sampler"),
    Private(f"{fabric.__name__}:Fabric.to_device"),
    Private(f"{fabric.__name__}:Fabric.all_reduce"),
    Private(f"{fabric.__name__}:Fabric.all_gather"),
)
