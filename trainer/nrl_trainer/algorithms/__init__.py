"""The algorithms, as pure functions: from a step's rewards to its loss.

    On the driver, in `training_batch`:

        scored groups ──> rewards for each token ──> advantages ──> training samples ──> loss weights
                          (`filters`, KL penalty)    (`advantages`)                      (`aggregation`)

    On each training worker, for each micro-batch, in `objectives`:

        log-probs and training samples ──> loss for each token ──> the micro-batch's loss, and metrics
                                           (`losses`, `importance`)

`training_batch.build_training_batch` computes the advantages, by one of the formulas in `advantages` or a user's own.
`registry` turns the names in `spec.algorithm` into these functions, and `dry_run` tries them before a run starts.
"""
