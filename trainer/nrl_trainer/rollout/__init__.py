"""The driver's side of generation: prompts go in, and scored groups of episodes come out.

RolloutManager      what the loop calls: update_weights, submit, poll, score
  Sampler           turns a request into engine requests: `single_turn`, `episodes` for several turns, or `mixed`
  EngineRouter      divides those among the engines, and gives a lost engine's work to the others
  EnginePool        starts and retires engines on rollout pods, which may come and go

`workflows` has what an episode's function sees, and `environments` the functions that play a library's episodes.
"""
