//! Saying a thing once, through `log`.

use std::{
    panic::Location,
    sync::{Mutex, PoisonError},
};

/// A setting that follows a schedule would otherwise be reported at every step.
const MOST_OF_A_KIND: usize = 16;

/// Each place in the source is a kind of its own.
#[track_caller]
pub(crate) fn warn_once(message: String) {
    static SAID: Mutex<Vec<(&Location<'_>, String)>> = Mutex::new(Vec::new());
    let (mut said, kind) = (SAID.lock().unwrap_or_else(PoisonError::into_inner), Location::caller());
    let earlier = || said.iter().filter(|(own, _)| *own == kind);
    if earlier().count() < MOST_OF_A_KIND && earlier().all(|(_, own)| *own != message) {
        log::warn!("{message}");
        said.push((kind, message));
    }
}

/// As [`warn_once`], at the level of information, for the one message that has nothing to mend.
#[cfg(feature = "cubecl")]
pub(crate) fn inform_once(message: &str) {
    static SAID: std::sync::Once = std::sync::Once::new();
    SAID.call_once(|| log::info!("{message}"));
}
