"""All that a new idea is built from. docs/extending.md says how each is used."""

from ds_latent.config.schema import Config
from ds_latent.data.problems import Problem
from ds_latent.data.training_data import TrainingData
from ds_latent.methods.codi import Codi
from ds_latent.methods.grpo.method import Grpo
from ds_latent.methods.likelihood.method import Likelihood
from ds_latent.methods.losses import ExplainerLoss, PriorLoss, StopLoss, TextLoss
from ds_latent.methods.self_training import SelfTraining
from ds_latent.methods.sft.method import Sft
from ds_latent.model.codes import CodedLatent, CodeHead, Share
from ds_latent.model.decoding import Request
from ds_latent.model.generation import Generation
from ds_latent.model.latents import Gaussian, GaussianHead, HiddenState, ProjectionHead
from ds_latent.model.loops import Jacobi
from ds_latent.model.noise import noise_key
from ds_latent.model.parts import Distribution, Latent, Loop, StopRule
from ds_latent.model.soft_tokens import SoftTokens
from ds_latent.model.spec import ModelSpec
from ds_latent.model.stop_rules import FixedCount, StopHead
from ds_latent.model.thinking import Thinking
from ds_latent.model.trajectory import Trajectory
from ds_latent.trainer.callbacks import Callback, State
from ds_latent.trainer.learner import Learner
from ds_latent.trainer.method import Method, Outcome, Step
from ds_latent.trainer.schedules import Plan
from ds_latent.trainer.terms import Batch, Example, LossTerm

__all__ = [
    "Batch",
    "Callback",
    "CodeHead",
    "CodedLatent",
    "Codi",
    "Config",
    "Distribution",
    "Example",
    "ExplainerLoss",
    "FixedCount",
    "Gaussian",
    "GaussianHead",
    "Generation",
    "Grpo",
    "HiddenState",
    "Jacobi",
    "Latent",
    "Learner",
    "Likelihood",
    "Loop",
    "LossTerm",
    "Method",
    "ModelSpec",
    "Outcome",
    "Plan",
    "PriorLoss",
    "Problem",
    "ProjectionHead",
    "Request",
    "SelfTraining",
    "Sft",
    "Share",
    "SoftTokens",
    "State",
    "Step",
    "StopHead",
    "StopLoss",
    "StopRule",
    "TextLoss",
    "Thinking",
    "TrainingData",
    "Trajectory",
    "noise_key",
]
