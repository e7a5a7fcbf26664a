"""The releases that are tested, and what we use of them that is not public."""

PACKAGES, TRAINER = ["transformers"], "Trainer"
OLDEST, NEWEST = "5.3", "5.27"
NAMES = {
    "{}:Trainer": """
        _get_output_dir _globalstep_last_logged _init_training_state _inner_training_loop
        _issue_warnings_after_load _load_best_model _load_from_checkpoint _load_optimizer_and_scheduler
        _load_rng_state _load_scaler _maybe_log_save_evaluate _prepare_for_training _save_checkpoint
        _total_loss_scalar _tr_loss _train_batch_size _trial get_batch_samples set_initial_training_values""",
    "{}.trainer_utils": "_is_peft_model",
}
OPTIONAL = "_keys_to_ignore_on_save"
