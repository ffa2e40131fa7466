//! Rules: which tables a group takes, and how a source row becomes a target row.

mod convert;
mod ddl;
mod limits;
mod mapping;
mod selection;

pub use convert::{Accepts, Affinity};
pub use ddl::{Statement, with_needs};
pub use mapping::{Mapping, Misfit, Slot, pairs};
pub use selection::{Pattern, Selection, TargetName};
