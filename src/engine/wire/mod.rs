//! What the connections of all engines that are servers have in common, below their messages.

mod channel;
mod record;
mod tls;
mod transport;

pub use channel::{Channel, Sender};
pub use record::Record;
pub use tls::{SslMode, Tls};
pub use transport::{Transport, connect_timeout, lost};
