"""The settings of verl, TRL and NeMo-RL, each with ours. docs/porting.md and the hint for an unknown field use them.

verl's names are without the prefix `actor_rollout_ref`, and TRL's are the fields of its configs.
"""

from typing import NamedTuple


class Setting(NamedTuple):
    """One of our fields, and what the others call it. Several names of one framework are separated by spaces."""

    ours: str  # Its path under `spec`. It is empty if nrl has no such field, and the note then says why.
    verl: str = ""
    trl: str = ""
    nemo_rl: str = ""
    note: str = ""

    @property
    def theirs(self) -> dict[str, list[str]]:
        """Its names, by framework."""
        return {"verl": self.verl.split(), "TRL": self.trl.split(), "NeMo-RL": self.nemo_rl.split()}


_MODEL = (
    Setting("model.name", "model.path", "model_name_or_path", "policy.model_name"),
    Setting("model.tokenizer", "model.tokenizer_path", "", "policy.tokenizer.name"),
    Setting("model.chatTemplate", "model.custom_chat_template", "chat_template_path", "", "It names a Jinja file"),
    Setting("model.dtype", "rollout.dtype", "bf16", "policy.precision"),
    Setting("model.trustRemoteCode", "model.trust_remote_code", "trust_remote_code"),
    Setting("model.configOverrides", "model.override_config", "", "policy.hf_config_overrides"),
    Setting("model.lora.rank", "model.lora_rank", "lora_r", "lora_cfg.dim"),
    Setting("model.lora.alpha", "model.lora_alpha", "lora_alpha", "lora_cfg.alpha"),
    Setting("model.lora.targets", "model.target_modules", "lora_target_modules", "lora_cfg.target_modules"),
    Setting("model.lora.dropout", "", "lora_dropout", "lora_cfg.dropout", "It applies to an adapter's input"),
)
_DATA = (
    Setting("data.train.path", "data.train_files", "dataset_name", "data.train.dataset_name"),
    Setting("data.train.columns.prompt", "data.prompt_key"),
    Setting("data.train.promptTemplate", "", "", "data.default.prompt_file", "It is the text, with columns in braces"),
    Setting("data.systemPrompt", "", "", "data.default.system_prompt_file", "It is the text itself"),
    Setting(
        "data.templateArgs",
        "data.apply_chat_template_kwargs",
        "chat_template_kwargs",
        "policy.tokenizer.chat_template_kwargs",
    ),
    Setting("data.shuffle", "data.shuffle", "shuffle_dataset", "data.shuffle"),
    Setting("data.maxPromptTokens", "data.max_prompt_length", "", "data.max_input_seq_length"),
    Setting(
        "data.maxTokens",
        "rollout.max_model_len",
        "max_length",
        "policy.max_total_sequence_length",
        "In RL without a workflow, the default of 4096 sets no limit, so write 4095 for that",
    ),
    Setting(
        "data.overlong",
        "data.truncation data.filter_overlong_prompts",
        "truncation_mode",
        note="`left` and `keep_end` are `truncate-left`",
    ),
    Setting("rewards", "custom_reward_function.name", "reward_funcs", "data.default.env_name"),
    Setting("rewards[].weight", "", "reward_weights"),
    Setting(
        "auxiliaryModels[].model",
        "reward_model.model.path",
        "reward_model_name_or_path",
        "env.reward_model.model_name",
        "The reward `reward-model` then names that model",
    ),
)
_SAMPLING = (
    Setting("training.batchSize", "data.train_batch_size", "", "grpo.num_prompts_per_step", "It counts prompts"),
    Setting(
        "training.batchSize", trl="generation_batch_size", note="Divide by the group size, since it counts prompts"
    ),
    Setting("algorithm.groupSize", "rollout.n", "num_generations", "grpo.num_generations_per_prompt"),
    Setting("rollout.maxNewTokens", "data.max_response_length", "max_completion_length", "generation.max_new_tokens"),
    Setting("rollout.temperature", "rollout.temperature", "temperature", "generation.temperature"),
    Setting("rollout.topP", "rollout.top_p", "top_p", "generation.top_p"),
    Setting("rollout.topK", "rollout.top_k", "top_k", "generation.top_k", "Leave it out in place of -1"),
    Setting("rollout.stop", "", "", "generation.stop_strings"),
    Setting("rollout.maxStaleness", "", "", "async_grpo.max_trajectory_age_steps"),
    Setting("algorithm.sampling", "algorithm.filter_groups.enable", "", "grpo.use_dynamic_sampling", "Use `dynamic`"),
    Setting("algorithm.filterMetric", "algorithm.filter_groups.metric", note="`acc` is `LABEL.acc`"),
    Setting("algorithm.maxRounds", "filter_groups.max_num_gen_batches", "", "grpo.dynamic_sampling_max_gen_batches"),
    Setting("algorithm.roundSize", "data.gen_batch_size", "", "grpo.batch_multiplier", "It counts prompts"),
    Setting("", trl="min_p repetition_penalty", note="Only the temperature, top-p and top-k shape the sampling"),
)
_LOSS = (
    Setting("algorithm.name", "algorithm.adv_estimator", "", "grpo.adv_estimator.name"),
    Setting(
        "algorithm.advantage",
        "algorithm.norm_adv_by_std_in_grpo",
        "scale_rewards",
        "grpo.normalize_rewards grpo.use_leave_one_out_baseline",
        "NeMo-RL's two together are `leave-one-out-normalized`",
    ),
    Setting(
        "algorithm.loss",
        "actor.policy_loss.loss_mode",
        "importance_sampling_level",
        "loss_fn.sequence_level_importance_ratios loss_fn.use_cispo",
    ),
    Setting("algorithm.aggregation", "actor.loss_agg_mode", "loss_type", "loss_fn.token_level_loss"),
    Setting("algorithm.clip.low", "actor.clip_ratio actor.clip_ratio_low", "epsilon", "loss_fn.ratio_clip_min"),
    Setting("algorithm.clip.high", "actor.clip_ratio_high", "epsilon_high", "loss_fn.ratio_clip_max"),
    Setting("algorithm.clip.dual", "actor.clip_ratio_c", "delta", "loss_fn.ratio_clip_c", "verl's default is 3"),
    Setting(
        "algorithm.kl.coefficient",
        "actor.kl_loss_coef actor.use_kl_loss algorithm.kl_ctrl.kl_coef",
        "beta",
        "loss_fn.reference_policy_kl_penalty",
    ),
    Setting(
        "algorithm.kl.estimator",
        "actor.kl_loss_type algorithm.kl_penalty",
        "",
        "loss_fn.reference_policy_kl_type",
        "`low_var_kl` is `k3` with `limit: 10`",
    ),
    Setting("algorithm.kl.inReward", "algorithm.use_kl_in_reward", "", "loss_fn.use_kl_in_reward"),
    Setting("algorithm.kl.limit", "", "", "loss_fn.kl_output_clamp_value"),
    Setting("algorithm.kl.ratioWeighted", "", "use_bias_correction_kl", "", "NeMo-RL always weighs so"),
    Setting("algorithm.entropyBonus", "actor.entropy_coeff", "entropy_coef"),
    Setting("algorithm.updates.passes", "actor.ppo_epochs", "num_iterations"),
    Setting("algorithm.updates.miniBatchSize", "actor.ppo_mini_batch_size", note="It counts prompts"),
    Setting(
        "algorithm.updates.miniBatchSize",
        nemo_rl="policy.train_global_batch_size",
        note="Divide by the group size, since it counts prompts",
    ),
    Setting(
        "algorithm.overlongPenalty.share",
        "reward_model.overlong_buffer.len",
        "",
        "reward_shaping.overlong_buffer_length",
        "Divide by `rollout.maxNewTokens`",
    ),
    Setting(
        "algorithm.overlongPenalty.factor",
        "reward_model.overlong_buffer.penalty_factor",
        "",
        "reward_shaping.overlong_buffer_penalty",
    ),
    Setting("algorithm.maskCutOff", "", "mask_truncated_completions", "grpo.overlong_filtering"),
    Setting(
        "algorithm.importanceSampling",
        "rollout_correction.rollout_is",
        "vllm_importance_sampling_correction",
        "loss_fn.use_importance_sampling_correction",
        "Ours is on by default in bfloat16, and `none` turns it off",
    ),
    Setting(
        "algorithm.importanceCap",
        "rollout_correction.rollout_is_threshold",
        "vllm_importance_sampling_clip_max",
        "loss_fn.truncated_importance_sampling_ratio",
    ),
    Setting("algorithm.teacher", "", "teacher_model_name_or_path", "teacher.model_name", "It names an auxiliary model"),
    Setting("algorithm.teacherTopK", nemo_rl="distillation.topk_logits_k"),
    Setting("algorithm.discount", "algorithm.gamma"),
    Setting("algorithm.gaeLambda", "algorithm.lam"),
    Setting("algorithm.critic.model", "critic.model.path"),
    Setting("algorithm.critic.learningRate", "critic.optim.lr"),
    Setting("algorithm.critic.valueClip", "critic.cliprange_value"),
    Setting("algorithm.critic.warmUpSteps", "trainer.critic_warmup"),
)
_OPTIMIZER = (
    Setting("training.steps", "trainer.total_training_steps", "max_steps", "grpo.max_num_steps"),
    Setting("training.epochs", "trainer.total_epochs", "num_train_epochs", "grpo.max_num_epochs"),
    Setting("training.learningRate", "actor.optim.lr", "learning_rate", "policy.optimizer.kwargs.lr"),
    Setting(
        "training.optimizer.weightDecay",
        "actor.optim.weight_decay",
        "weight_decay",
        "policy.optimizer.kwargs.weight_decay",
        "verl's default is 0.01",
    ),
    Setting("training.optimizer.betas", "actor.optim.betas", "adam_beta1 adam_beta2", "policy.optimizer.kwargs.betas"),
    Setting("training.optimizer.epsilon", "", "adam_epsilon", "policy.optimizer.kwargs.eps"),
    Setting("training.maxGradNorm", "actor.grad_clip", "max_grad_norm", "policy.max_grad_norm"),
    Setting(
        "training.schedule.decay", "actor.optim.lr_scheduler_type", "lr_scheduler_type", "scheduler.lr_decay_style"
    ),
    Setting(
        "training.schedule.warmUpSteps",
        "actor.optim.lr_warmup_steps",
        "warmup_steps",
        "scheduler.kwargs.total_iters scheduler.lr_warmup_iters",
    ),
    Setting("training.schedule.startShare", "", "", "scheduler.kwargs.start_factor", "verl and TRL begin at 0"),
    Setting("training.schedule.finalShare", "actor.optim.min_lr_ratio"),
    Setting("training.seed", "data.seed", "seed", "grpo.seed"),
)
_EVALUATION = (
    Setting("data.eval[].path", "data.val_files", "", "data.validation"),
    Setting("data.eval[].split", "", "", "data.train.split_validation_size", "Take a slice, as in `train[95%:]`"),
    Setting("data.eval[].maxRows", "data.val_max_samples", "", "grpo.max_val_samples"),
    Setting("data.eval[].samples", "val_kwargs.n", "num_generations_eval", "grpo.val_num_generations_per_prompt"),
    Setting(
        "data.eval[].temperature", "val_kwargs.temperature", "", "generation.val_temperature", "verl's default is 0"
    ),
    Setting("data.eval[].topP", "val_kwargs.top_p", "", "generation.val_top_p"),
    Setting("data.eval[].topK", "val_kwargs.top_k", "", "generation.val_top_k"),
    Setting("evaluation.everySteps", "trainer.test_freq", "eval_steps", "grpo.val_period"),
    Setting("evaluation.atStart", "trainer.val_before_train", "eval_on_start", "grpo.val_at_start"),
    Setting("evaluation.atEnd", "", "", "grpo.val_at_end"),
    Setting("mode", "trainer.val_only", note="Use `evaluate`"),
    Setting("checkpoints.everySteps", "trainer.save_freq", "save_steps", "checkpointing.save_period"),
    Setting("checkpoints.keep", "trainer.max_actor_ckpt_to_keep", "save_total_limit"),
    Setting("checkpoints.bestCount", "", "", "checkpointing.keep_top_k"),
    Setting("checkpoints.best.metric", "", "metric_for_best_model", "checkpointing.metric_name"),
    Setting("checkpoints.best.mode", "", "greater_is_better", "checkpointing.higher_is_better"),
    Setting("storage", "trainer.default_local_dir", "output_dir", "checkpointing.checkpoint_dir"),
    Setting("resumeFrom.path", "trainer.resume_from_path", "resume_from_checkpoint"),
    Setting("", "trainer.resume_mode", note="A run always resumes from its newest checkpoint"),
    Setting("monitors", "trainer.logger", "report_to", "logger.wandb_enabled logger.tensorboard_enabled"),
    Setting("project", "trainer.project_name", "", "logger.wandb.project"),
    Setting("monitors.wandb.name", "trainer.experiment_name", "run_name", "logger.wandb.name"),
    Setting("monitors.gpus", "", "", "logger.monitor_gpus"),
)
_HARDWARE = (
    Setting("cluster.trainer.replicas", "trainer.nnodes", "", "cluster.num_nodes"),
    Setting("cluster.trainer.gpus", "trainer.n_gpus_per_node", "", "cluster.gpus_per_node"),
    Setting("cluster.rollout", "", "vllm_mode", "generation.colocated", "Without it, the engines are colocated"),
    Setting("training.backend", "actor.strategy", "", "megatron_cfg.enabled"),
    Setting(
        "training.maxTokensPerDevice",
        "actor.ppo_max_token_len_per_gpu actor.ppo_micro_batch_size_per_gpu",
        "per_device_train_batch_size gradient_accumulation_steps",
        "sequence_packing.train_mb_tokens policy.train_micro_batch_size",
        "It counts tokens, and changes no gradient",
    ),
    Setting("training.parallelism.context", "actor.ulysses_sequence_parallel_size", "", "context_parallel_size"),
    Setting("training.parallelism.tensor", nemo_rl="megatron_cfg.tensor_model_parallel_size"),
    Setting("training.parallelism.pipeline", nemo_rl="megatron_cfg.pipeline_model_parallel_size"),
    Setting("training.parallelism.expert", nemo_rl="megatron_cfg.expert_model_parallel_size"),
    Setting(
        "training.recomputeActivations",
        "model.enable_gradient_checkpointing",
        "gradient_checkpointing",
        "activation_checkpointing",
    ),
    Setting("training.offload", "fsdp_config.optimizer_offload fsdp_config.param_offload", "", "cpu_offload"),
    Setting("training.freezeRouter", nemo_rl="megatron_cfg.freeze_moe_router"),
    Setting("rollout.engine", "rollout.name", "use_vllm", "generation.backend"),
    Setting(
        "rollout.tensorParallel",
        "rollout.tensor_model_parallel_size",
        "vllm_tensor_parallel_size",
        "vllm_cfg.tensor_parallel_size",
    ),
    Setting(
        "rollout.engineArgs",
        "rollout.gpu_memory_utilization rollout.max_num_batched_tokens rollout.enable_chunked_prefill",
        "vllm_gpu_memory_utilization",
        "vllm_cfg.gpu_memory_utilization generation.vllm_kwargs",
        "It takes vLLM's own names",
    ),
    Setting(
        "",
        "model.use_remove_padding actor.use_dynamic_bsz",
        "packing padding_free",
        "policy.sequence_packing policy.dynamic_batching",
        "Samples are always packed, where the model allows it",
    ),
)
SETTINGS_BY_TOPIC = {
    "The model": _MODEL,
    "Data and rewards": _DATA,
    "Sampling": _SAMPLING,
    "The loss": _LOSS,
    "The optimizer and the length of the run": _OPTIMIZER,
    "Evaluation, checkpoints and monitors": _EVALUATION,
    "Hardware and memory": _HARDWARE,
}
