//! What every long-running process has in common: being started, answering the shell, retrying
//! lost connections, and recording how it ended.

mod group;
mod heap;
mod launch;
pub mod reading;
mod reports;
mod retry;

pub use group::{Job, run};
pub use heap::{hold_heap, trim_heap};
pub use launch::{Launch, Life, own_program};
