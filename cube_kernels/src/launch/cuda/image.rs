//! What the compiler makes, the disk cache keeps and the driver loads.

/// A compiled kernel.
pub(super) struct Image {
    /// A cubin, or PTX that ends in a zero byte.
    pub code: Vec<u8>,
    /// All of it is dynamic.
    pub shared_bytes: u32,
}

impl Image {
    pub fn to_bytes(&self) -> Vec<u8> {
        [&self.shared_bytes.to_le_bytes()[..], &self.code].concat()
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Option<Self> {
        let (shared_bytes, code) = bytes.split_first_chunk()?;
        Some(Self { code: code.to_vec(), shared_bytes: u32::from_le_bytes(*shared_bytes) })
    }
}
