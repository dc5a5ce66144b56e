"""What several test files share: tables of cases, oracles, small models and the way to start processes."""
