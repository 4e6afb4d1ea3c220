//! The text to learn, in which each byte is a token.

use burn::tensor::{Device, Int, Tensor, TensorData};
use rand::{RngExt, rngs::StdRng};
use std::{fs, path::Path};

pub const VOCABULARY: usize = 256;

const BUILT_IN: &str = include_str!("../../LICENSE-APACHE");

/// Always longer than its context.
pub struct Text {
    bytes: Vec<u8>,
    context: usize,
}

pub struct Batch {
    /// `[batch, context]`.
    pub inputs: Tensor<2, Int>,
    /// The token after each input, `[batch * context]`.
    pub targets: Tensor<1, Int>,
}

impl Text {
    pub fn load(path: Option<&Path>, context: usize) -> Result<Self, String> {
        let bytes = match path {
            Some(path) => fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?,
            // Its indentation would be much of what the model learns.
            None => BUILT_IN.lines().map(str::trim).collect::<Vec<_>>().join("\n").into_bytes(),
        };
        if bytes.len() <= context {
            return Err(format!("the text has {} bytes, but training needs at least {}", bytes.len(), context + 1));
        }
        Ok(Self { bytes, context })
    }

    pub fn byte_count(&self) -> usize {
        self.bytes.len()
    }

    /// The first window.
    pub fn opening(&self) -> &[u8] {
        &self.bytes[..self.context]
    }

    pub fn random_batch(&self, windows: usize, rng: &mut StdRng, device: &Device) -> Batch {
        let starts: Vec<usize> = (0..windows).map(|_| rng.random_range(0..self.bytes.len() - self.context)).collect();
        let shifted = |by: usize| starts.iter().flat_map(move |start| &self.bytes[start + by..][..self.context]);
        Batch {
            inputs: tokens(shifted(0), [windows, self.context], device),
            targets: tokens(shifted(1), [windows * self.context], device),
        }
    }
}

pub fn tokens<'a, const D: usize>(
    bytes: impl IntoIterator<Item = &'a u8>,
    shape: [usize; D],
    device: &Device,
) -> Tensor<D, Int> {
    Tensor::from_data(TensorData::new(bytes.into_iter().map(|&byte| i32::from(byte)).collect(), shape), device)
}

/// Replaces invalid UTF-8, and control characters that a terminal would act on.
pub fn printable(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{fffd}")
}
