"""The facts about a model that its tensors do not show: its config, and its architecture."""
