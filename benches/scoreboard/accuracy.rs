//! Our side of the accuracy suite: it writes inputs and results to files, which `accuracy.py` judges.

use crate::{python, timing::Tensors};
use burn::tensor::{DType, Device, Distribution, Tensor};
use burn_flash_attention::{Attention, Engine, Mask};
use std::{ffi::OsString, path::Path};

/// The rows at the end of a sequence that are judged. Under a causal mask, their results need no other query.
const JUDGED_ROWS: usize = 4096;

struct Case {
    heads: usize,
    length: usize,
    size: usize,
    has_outliers: bool,
}

impl Case {
    fn name(&self) -> String {
        let values = if self.has_outliers { "outliers" } else { "normal" };
        format!("d{}-s{}-{values}", self.size, self.length)
    }

    /// With outliers, one value in a thousand gets a second term that is ten times as large.
    fn random(&self, device: &Device) -> Tensor<4> {
        let draw = |distribution| Tensor::<4>::random([1, self.heads, self.length, self.size], distribution, device);
        let values = draw(Distribution::Normal(0.0, 1.0));
        let outliers =
            self.has_outliers.then(|| draw(Distribution::Normal(0.0, 10.0)) * draw(Distribution::Bernoulli(1e-3)));
        outliers.into_iter().fold(values, Tensor::add).cast(DType::BF16)
    }
}

fn cases() -> impl Iterator<Item = Case> {
    let shapes = [(8, JUDGED_ROWS, 64), (8, JUDGED_ROWS, 128), (8, JUDGED_ROWS, 256), (1, 1 << 20, 64)];
    shapes
        .into_iter()
        .flat_map(|(heads, length, size)| [false, true].map(|has_outliers| Case { heads, length, size, has_outliers }))
}

fn write(file: &Path, tensors: [Tensor<4>; 4]) -> Result<(), String> {
    let data = Tensor::cat(tensors.into(), 0).into_data();
    std::fs::write(file, data.as_bytes()).map_err(|error| format!("cannot write {}: {error}", file.display()))
}

/// Returns whether any case's name contains `filter`.
pub fn print_table(python: &str, filter: &str, device: &Device) -> Result<bool, String> {
    let folder = tempfile::tempdir().map_err(|error| error.to_string())?;
    let mut arguments: Vec<OsString> = Vec::new();
    device.seed(0);
    for case in cases().filter(|case| case.name().contains(filter)) {
        let (name, tensors) = (case.name(), Tensors(std::array::from_fn(|_| case.random(device))));
        write(&folder.path().join(&name), tensors.0.clone())?;
        arguments.push(folder.path().join(&name).into());
        for (who, engine) in [("ours", None), ("ours-ampere", Some(Engine::Ampere))] {
            let attention = engine.into_iter().fold(Attention::new().mask(Mask::causal()), Attention::engine);
            let results = tensors.results(|q, k, v| attention.forward(q, k, v));
            let judged = results.map(|result| result.narrow(2, case.length - JUDGED_ROWS, JUDGED_ROWS));
            write(&folder.path().join(format!("{name}.{who}")), judged)?;
        }
    }
    if !arguments.is_empty() {
        python::run(python, include_str!("../accuracy.py"), &arguments, |line| println!("{line}"))?;
    }
    Ok(!arguments.is_empty())
}
