"""The rollout engines, which generate completions. An engine is one replica, and knows nothing of Ray.

`protocol.Engine` is the interface, which `vllm.engine` and `transformers_engine` implement. `engine_loop` steps one.

    requests      `Engine.add_requests` ──> `Engine.step`, again and again ──> completions

    new weights   `Engine.update_weights`, once for each bucket
                    ──> in each of vLLM's workers, `receive_weights` in `vllm/weight_transfer.py`
                    ──> `WeightReceiver.receive` in `weights/receiver.py`, which fetches the bucket
                    ──> the model's `load_weights`, which copies it in place

The transformers engine has no workers, and calls its `WeightReceiver` itself.
"""
