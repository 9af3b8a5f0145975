"""The compiled step that advances a run: its gradients, its optimizer, and its fit into memory."""
