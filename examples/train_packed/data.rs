//! Documents of bytes, packed into batches with no padding.

use burn::{
    data::{
        dataloader::{DataLoader, DataLoaderBuilder, batcher::Batcher},
        dataset::InMemDataset,
    },
    tensor::{Device, Int, Tensor},
};
use std::sync::Arc;

/// At least two bytes: each but the last is an input, and each but the first a target.
pub type Document = Vec<u8>;

/// The paragraphs of `text`, cut into pieces of at most `longest` bytes.
pub fn documents(text: &str, longest: usize) -> Vec<Document> {
    let lines: Vec<_> = text.lines().map(str::trim).collect();
    let paragraphs = lines.split(|line| line.is_empty()).map(|lines| lines.join(" ").into_bytes());
    let pieces = paragraphs.flat_map(|paragraph| paragraph.chunks(longest).map(<[u8]>::to_vec).collect::<Vec<_>>());
    pieces.filter(|piece| piece.len() > 1).collect()
}

/// Each tensor is `[tokens]`.
#[derive(Debug, Clone)]
pub struct Batch {
    pub inputs: Tensor<1, Int>,
    pub targets: Tensor<1, Int>,
    /// They restart at 0 with each document.
    pub positions: Tensor<1, Int>,
}

pub struct Packer;

impl Batcher<Document, Batch> for Packer {
    fn batch(&self, documents: Vec<Document>, device: &Device) -> Batch {
        let packed = |value: fn(&Document, usize) -> i32| {
            let of_each = documents
                .iter()
                .flat_map(|document| (0..document.len() - 1).map(move |position| value(document, position)));
            Tensor::from_data(of_each.collect::<Vec<_>>().as_slice(), device)
        };
        Batch {
            inputs: packed(|document, position| document[position].into()),
            targets: packed(|document, position| document[position + 1].into()),
            positions: packed(|_, position| position as i32),
        }
    }
}

/// The order is fixed, so that a resumed run sees the batches that an unbroken one would.
pub fn loader(documents: &[Document], batch_size: usize, device: &Device) -> Arc<dyn DataLoader<Batch>> {
    DataLoaderBuilder::new(Packer)
        .batch_size(batch_size)
        .set_device(device.clone())
        .build(InMemDataset::new(documents.to_vec()))
}
