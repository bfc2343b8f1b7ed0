"""The race of backends that `tune` runs, the advice that follows, and FlashInfer's tactics."""
