"""What users pass, as checked arrays: `tables` converts, `inputs` checks, `Data` holds."""
