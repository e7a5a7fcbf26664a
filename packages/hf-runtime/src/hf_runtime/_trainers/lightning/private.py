"""The releases that are tested, and what we use of them that is not public."""

PACKAGES, TRAINER = ["lightning.pytorch", "pytorch_lightning"], "Trainer"
OLDEST, NEWEST = "2.5", "2.6"
NAMES = {
    "{}:Trainer": "_accelerator_connector _checkpoint_connector _logger_connector",
    "{}.callbacks:ModelCheckpoint": "_last_global_step_saved",
    "{}.loops:_FitLoop": """
        _combined_loader _data_fetcher _load_combined_loader_states _restart_stage _should_reload_train_dl""",
    "{}.loops:_TrainingEpochLoop": "_num_ready_batches_reached _results _should_accumulate _skip_next_val",
    "{}.loops:_EvaluationLoop": "_combined_loader _should_reload_val_dl",
    "{}.overrides.distributed": "_DatasetSamplerWrapper",
    "{}.trainer.connectors.checkpoint_connector:_CheckpointConnector": """
        _ckpt_path _get_lightning_module_state_dict _loaded_checkpoint _restore_modules_and_callbacks
        _user_managed""",
    "{}.trainer.connectors.logger_connector:_LoggerConnector": "_callback_metrics _first_loop_iter",
    "{}.utilities.combined_loader:CombinedLoader": "_flattened _iterator",
    "{}.utilities.combined_loader:_MaxSizeCycle": "_consumed _idx",
    "torchmetrics:Metric": "_defaults _reductions _update_count",
    "torch.utils.data.dataloader:_BaseDataLoaderIter": "_index_sampler _num_yielded",
}
OPTIONAL = "_defer_save_until_validation _id _optimizer_step_post_hooks _version"
