"""The processes that Ray starts, and the driver's handles on them.

driver                                  pods
TrainGroup ───────────────────────────> TrainWorker     one for each rank; holds a training backend
WeightSynchronizer ───────────────────> both            moves the weights from the first kind to the second
EngineRouter (in `rollout`) ──────────> EngineWorker    one for each replica; holds an inference engine
EpisodeWorkerPool (in `rollout`) ─────> EpisodeWorker   runs workflows, and calls the engines itself
RewardPool, AuxiliaryEngines ─────────> RewardWorker, AuxiliaryModelWorker
"""
