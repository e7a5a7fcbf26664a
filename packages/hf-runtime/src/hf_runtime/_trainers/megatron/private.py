"""The releases that are tested, and what we use of them that is not public."""

PACKAGES, TRAINER, VERSIONED = ["megatron"], None, "megatron.core"
OLDEST, NEWEST = "0.12", "0.19"
NAMES = {
    "{}.training.training": """
        evaluate_and_print_results load_checkpoint maybe_finalize_async_save preprocess_common_state_dict
        save_checkpoint setup_model_and_optimizer should_disable_forward_pre_hook train_step update_num_microbatches""",
    "{}.training.async_utils": "is_empty_async_queue",
}
