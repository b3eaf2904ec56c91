"""Language models behind one protocol, with journalling, repair and budgets."""
