"""Steps that train many runs to answer one question: sweeps, searches and scaling laws."""
