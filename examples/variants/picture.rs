//! From an attention to a picture of its weights.

use burn::tensor::{Device, Tensor};
use burn_flash_attention::Attention;
use std::{error::Error, fs, iter::repeat_n, path::Path};

/// The most pixels across, unless there are more keys than that.
const WIDTH: usize = 512;
const PAPER: [u8; 3] = [244, 244, 240];
const INK: [u8; 3] = [24, 68, 140];

/// The weights that the rules alone give, a row for each query.
pub fn weights(
    attention: &Attention,
    queries: usize,
    keys: usize,
    device: &Device,
) -> Result<Vec<f32>, Box<dyn Error>> {
    // Every dot product is zero.
    let [q, k] = [queries, keys].map(|length| Tensor::zeros([1, 1, length, 64], device));
    Ok(attention.weights(q, k).try_into_vec_as()?)
}

/// Writes a PNG with queries down and keys across.
pub fn save(weights: &[f32], keys: usize, path: &Path) -> Result<(), Box<dyn Error>> {
    let zoom = (WIDTH / keys).max(1);
    let pixels: Vec<u8> = weights.chunks(keys).flat_map(|row| shades(row, zoom).repeat(zoom)).collect();

    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, (keys * zoom) as u32, (weights.len() / keys * zoom) as u32);
    encoder.set_color(png::ColorType::Indexed);
    encoder.set_palette(palette());
    encoder.set_compression(png::Compression::High);
    let mut writer = encoder.write_header()?;
    writer.write_image_data(&pixels)?;
    writer.finish()?;
    Ok(fs::write(path, file)?)
}

/// Relative to the row's largest weight, or else rows that see many keys would fade.
fn shades(row: &[f32], zoom: usize) -> Vec<u8> {
    let largest = row.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
    row.iter().flat_map(|weight| repeat_n((weight / largest * 255.0).round() as u8, zoom)).collect()
}

fn palette() -> Vec<u8> {
    let blend = |shade: u32, paper: u8, ink: u8| (u32::from(paper) * (255 - shade) + u32::from(ink) * shade) / 255;
    (0..=255).flat_map(|shade| [0, 1, 2].map(|channel| blend(shade, PAPER[channel], INK[channel]) as u8)).collect()
}
