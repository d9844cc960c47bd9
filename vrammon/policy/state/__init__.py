"""All that the policy knows: one record for each server, model and demand."""
