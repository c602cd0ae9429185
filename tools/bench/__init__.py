"""What durability costs: ours, beside DBOS and Temporal."""
