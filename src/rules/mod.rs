//! Rules: which tables a group takes, and how a source row becomes a target row.

mod convert;
mod mapping;
mod selection;

pub use convert::{Accepts, Affinity, show};
pub use mapping::{Mapping, Misfit, Slot};
pub use selection::{Pattern, Selection, TargetName};
