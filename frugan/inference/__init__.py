"""What users do with a trained model: sample, mix, project and export."""
