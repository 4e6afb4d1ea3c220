//! A GPU with its compiler and its kernels.

use super::{
    compiled::{Compiled, Launchable},
    compiler::Compiler,
    driver::Device,
    server,
    settings::Settings,
};
use crate::launch::{kernel::OwnKernel, setup_error::SetupError, target::Target};
use cubecl::prelude::*;
use cubecl_common::hash::StableHasher;
use std::{
    collections::HashMap,
    hash::Hash,
    sync::{LazyLock, Mutex, OnceLock, PoisonError},
};

/// Older cards take their scalars in a buffer and not as arguments. They are left to CubeCL's own launch.
const OLDEST_CAPABILITY: u32 = 70;

/// One GPU, and the kernels that it has been asked for. Like CubeCL's own, they stay until the process ends.
pub struct Card {
    compiler: Compiler,
    relay: Client,
    /// By their hashes.
    kernels: Mutex<HashMap<u128, Vec<&'static Compiled>>>,
}

type Opened = OnceLock<Option<Result<Card, SetupError>>>;

impl Card {
    /// `None` if CubeCL launches the kernels on this device.
    pub fn of(client: &Client) -> Result<Option<&'static Self>, SetupError> {
        static CARDS: LazyLock<Mutex<HashMap<u16, &'static Opened>>> = LazyLock::new(Mutex::default);
        let Some(index) = server::card_index(client) else { return Ok(None) };
        let mut cards = CARDS.lock().unwrap_or_else(PoisonError::into_inner);
        let opened: &Opened = cards.entry(index).or_insert_with(|| Box::leak(Box::default()));
        // Opening a card waits for its thread, which must not hold up the others.
        drop(cards);
        opened
            .get_or_init(|| Self::open(client, index).transpose())
            .as_ref()
            .map(Result::as_ref)
            .transpose()
            .map_err(Clone::clone)
    }

    fn open(client: &Client, index: u16) -> Result<Option<Self>, SetupError> {
        let device = Device::open(index)?;
        if device.capability < OLDEST_CAPABILITY {
            return Ok(None);
        }
        let compiler = Compiler::new(&device, Settings::from_environment()?)?;
        Ok(Some(Self { compiler, relay: server::start_relay(client, device), kernels: Mutex::default() }))
    }

    pub fn target(&self) -> Target {
        self.compiler.target
    }

    /// Starts to compile `kernel`, unless this card has met it before.
    pub fn compile<K: OwnKernel + PartialEq + Hash>(&'static self, kernel: K) -> &'static Compiled {
        let hash = StableHasher::hash_one(&kernel);
        let mut kernels = self.kernels.lock().unwrap_or_else(PoisonError::into_inner);
        let alike = kernels.entry(hash).or_default();
        alike.iter().copied().find(|known| known.is(&kernel)).unwrap_or_else(|| {
            let started = Compiled::start(&self.compiler, Box::new(kernel));
            alike.push(started);
            started
        })
    }

    /// The number of the graph that this thread's stream is recording, if it is.
    pub fn recording(&self, client: &Client) -> Result<Option<u64>, ()> {
        server::recording(client).ok_or(())
    }

    /// Queues a launch, behind all that this thread has queued through CubeCL.
    pub fn launch(&self, kernel: &'static Compiled, grid: CubeCount, arguments: KernelLauncher) {
        arguments.launch(grid, Launchable(kernel), &self.relay);
    }
}
