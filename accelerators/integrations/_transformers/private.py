"""Every private member of transformers that the adapter calls, overrides or replaces."""

from accelerators.upstream import Private

_TRAINER = "transformers.trainer:Trainer."
_ARGUMENTS = "transformers.training_args:TrainingArguments."
_RESUMING = ("_load_callback_state", "init_training_references")

MEMBERS = (
    # Chooses a device and ranks by itself.
    Private(_ARGUMENTS + "_setup_devices"),
    Private(_ARGUMENTS + "device", uses=("_setup_devices",)),
    Private(_ARGUMENTS + "n_gpu", uses=("_n_gpu",)),
    # Names the class that it builds, so ours takes that name for the length of the call.
    Private("transformers.trainer:Accelerator"),
    Private(_TRAINER + "create_accelerator_and_postprocess", uses=("Accelerator",)),
    Private("accelerate.state:AcceleratorState._reset_state"),
    # Moves values that the device would round.
    Private(_TRAINER + "_prepare_input"),
    Private(_TRAINER + "_prepare_inputs", uses=("_prepare_input",)),
    # Gathers the loss through whichever vendor's package is installed.
    Private(
        _TRAINER + "_maybe_log_save_evaluate",
        uses=("_globalstep_last_logged", "_total_loss_scalar", "_get_learning_rate", "_save_checkpoint"),
    ),
    # These write and read device tensors, and know the generators of only some devices.
    Private(_TRAINER + "_save"),
    Private(_TRAINER + "_save_checkpoint", uses=("_save_optimizer_and_scheduler", "_save_rng_state")),
    Private(_TRAINER + "_save_optimizer_and_scheduler"),
    Private(_TRAINER + "_load_optimizer_and_scheduler"),
    Private(_TRAINER + "_save_rng_state"),
    Private(_TRAINER + "_load_rng_state"),
    # These let peft choose the device onto which it reads an adapter.
    Private(_TRAINER + "_load_from_checkpoint", uses=("load_adapter",)),
    Private(_TRAINER + "_load_best_model", uses=("load_adapter",)),
    # These derive the place in the data from the number of steps.
    Private(_TRAINER + "_inner_training_loop", uses=("set_initial_training_values",)),
    Private(_TRAINER + "_inner_training_loop", uses=_RESUMING, before="5.3"),
    Private(_TRAINER + "_init_training_state", uses=_RESUMING, since="5.3"),
    # The loop that calls the overrides, which later releases split up.
    Private(
        _TRAINER + "_inner_training_loop",
        uses=("_maybe_log_save_evaluate", "_load_optimizer_and_scheduler", "_load_rng_state"),
        before="5.3",
    ),
    Private(_TRAINER + "_run_epoch", uses=("_maybe_log_save_evaluate", "_load_rng_state"), since="5.3"),
    Private(_TRAINER + "_prepare_for_training", uses=("_load_optimizer_and_scheduler",), since="5.3"),
    # Holds torch's checkpoint function, which the device's replaces.
    Private("transformers:PreTrainedModel._set_gradient_checkpointing", uses=("_gradient_checkpointing_func",)),
    # Turning Hub kernels off needs a device that their library knows.
    Private("transformers.integrations.hub_kernels:kernelize", uses=("_kernels_device",), since="5.27"),
    # Older releases resume with the checkpoint's batch size, whatever the arguments say.
    Private(_TRAINER + "get_train_dataloader", uses=("_train_batch_size",)),
)
