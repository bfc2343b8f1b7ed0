"""Races backends, chooses one for a server, and shares FlashInfer's tactics."""
