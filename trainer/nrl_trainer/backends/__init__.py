"""The training backends, which hold the weights and update them. A backend is one rank, and knows nothing of Ray.

    driver            `packing` divides an update's samples into micro-batches for each data-parallel rank.
       │
    training worker   `model_state.ModelState` holds the policy, the reference and the critic, and offloads them.
       │
    `Backend`         `fsdp` or `megatron`, for each micro-batch:
                      `packed_batch` ──> the model, with `attention` ──> `fused_logprobs` or `outputs` ──> the loss

A backend reports its shards: which slice of which Hugging Face tensor the rank holds. `checkpoint`, the weight sync and
the export work on those alone, so they are the same for every backend and layout. `protocol` is the interface.
"""
