"""Turns completions into rewards.

    Scorer.score(groups) -> a ScoringJob for each list of rewards -> RewardSet.run, in the driver or in a reward pod
                                                                       |- BuiltInReward: math, exact, regex, ...
                                                                       |- CodeReward: a row's tests, in a sandbox
                                                                       |- FunctionReward: the user's own code
                                                                       `- JudgeReward: an auxiliary model's score

`protocol.py` has what every kind of reward takes and returns.
"""
