"""The releases that are tested, and what we use of them that is not public."""

PACKAGES, TRAINER = ["accelerate"], "Accelerator"
OLDEST, NEWEST = "1.3", "1.16"
NAMES = {
    "{}:Accelerator": "_custom_objects _dataloaders _models _optimizers _schedulers",
    "{}.data_loader:DataLoaderDispatcher": "_fetch_batches",
}
