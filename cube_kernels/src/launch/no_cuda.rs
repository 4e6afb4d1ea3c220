//! Stands in for `cuda/` without that feature: no device is a card, so CubeCL launches every kernel.

use super::{gemm::Gemm, kernel::OwnKernel, setup_error::SetupError, target::Target};
use cubecl::{prelude::*, server::Handle};

pub enum Card {}

pub enum Compiled {}

impl Card {
    pub fn of(_: &Client) -> Result<Option<&'static Self>, SetupError> {
        Ok(None)
    }

    pub fn target(&self) -> Target {
        match *self {}
    }

    pub fn compile<K: OwnKernel>(&'static self, _: K) -> &'static Compiled {
        match *self {}
    }

    pub fn recording(&self, _: &Client) -> Result<Option<u64>, ()> {
        match *self {}
    }

    pub fn check_blas(&self) -> Result<(), &str> {
        match *self {}
    }

    pub fn multiply(&self, _: Gemm, _: KernelLauncher) {
        match *self {}
    }

    pub fn launch(&self, _: &'static Compiled, _: CubeCount, _: KernelLauncher) {
        match *self {}
    }
}

impl Compiled {
    pub fn wait(&self) {
        match *self {}
    }
}

pub fn relayed(handle: Handle) -> Handle {
    handle
}
