//! One run of Burn's trainer, with its checkpoints.

use super::{
    data::{Document, loader},
    model::Decoder,
    silent::Silent,
};
use burn::train::{
    ExecutionStrategy, Learner, SupervisedTraining, checkpoint::KeepLastNCheckpoints, metric::LossMetric,
};
use std::{fs, path::Path};

pub struct Run<'a> {
    /// Gets the logs and the checkpoints.
    pub folder: &'a Path,
    pub training: &'a [Document],
    pub validation: &'a [Document],
    /// The documents of one device in one step.
    pub batch_size: usize,
    /// The last epoch, counted from the start of the first run.
    pub epochs: usize,
    /// The epoch after which to go on.
    pub resume: Option<usize>,
    pub strategy: ExecutionStrategy,
    pub prints_summary: bool,
}

/// The last epoch of which `folder` has a whole checkpoint.
pub fn last_checkpoint(folder: &Path) -> Option<usize> {
    let folder = folder.join("checkpoint");
    let names = fs::read_dir(&folder).ok()?.flatten().map(|file| file.file_name());
    let epochs = names.filter_map(|name| name.to_str()?.strip_prefix("model-")?.strip_suffix(".bpk")?.parse().ok());
    epochs
        .filter(|epoch: &usize| {
            ["optim", "scheduler"].iter().all(|part| folder.join(format!("{part}-{epoch}.bpk")).exists())
        })
        .max()
}

impl Run<'_> {
    pub fn train(self, learner: Learner<Decoder>) -> Result<Decoder, String> {
        let device = self.strategy.main_device().clone();
        let mut training = SupervisedTraining::new(
            self.folder,
            loader(self.training, self.batch_size, &device),
            loader(self.validation, self.batch_size, &device.without_autodiff()),
        )
        .metrics((LossMetric::new(),))
        .with_default_checkpointers()
        .with_checkpointing_strategy(KeepLastNCheckpoints::new(2))
        .with_training_strategy(self.strategy.into())
        .with_application_logger(None)
        .renderer(Box::new(Silent))
        .gradient_checkpointing()
        .num_epochs(self.epochs);
        if let Some(epoch) = self.resume {
            training = training.checkpoint(epoch);
        }
        let result = if self.prints_summary { training.summary() } else { training }.launch(learner);
        match result.error {
            Some(error) => Err(format!("training failed: {error}")),
            None => Ok(result.model),
        }
    }
}
