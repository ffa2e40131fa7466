//! A socket to a server, with or without TLS.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::net::sockopt;
use rustls::ClientConnection;

use super::Tls;
use crate::engine::{Fault, FaultKind};

const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A silent peer is given up after one idle period and three probes: about a minute.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(30);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);

pub trait Socket: Read + Write + AsFd + Send {}
impl<T: Read + Write + AsFd + Send> Socket for T {}

/// It blocks until `unblock`, so that an engine can ask for TLS in its own way.
pub struct Transport {
    pub socket: Box<dyn Socket>,
    tls: Option<ClientConnection>,
}

pub fn lost(error: io::Error) -> anyhow::Error {
    let cause = if error.kind() == io::ErrorKind::UnexpectedEof {
        "it closed the connection".into()
    } else {
        error.to_string()
    };
    Fault::error(FaultKind::Disconnected, format!("no connection to the server: {cause}"))
}

/// The value of the URL option. Zero means no limit.
pub fn connect_timeout(seconds: Option<String>) -> Result<Duration> {
    let Some(seconds) = seconds else { return Ok(DEFAULT_CONNECT_TIMEOUT) };
    let seconds = seconds.parse::<u32>().context("connect_timeout must be a number of seconds")?;
    Ok(Duration::from_secs(if seconds == 0 { u32::MAX } else { seconds }.into()))
}

impl Transport {
    pub fn tcp(host: &str, port: u16, timeout: Duration) -> Result<Self> {
        Ok(Self { socket: Box::new(connect_tcp(host, port, timeout).map_err(lost)?), tls: None })
    }

    pub fn unix(path: &Path, timeout: Duration) -> Result<Self> {
        let socket = UnixStream::connect(path).map_err(lost)?;
        socket.set_read_timeout(Some(timeout))?;
        Ok(Self { socket: Box::new(socket), tls: None })
    }

    pub fn secure(&mut self, tls: &Tls, host: &str) -> Result<()> {
        let session = self.tls.insert(tls.session(host)?);
        while session.is_handshaking() {
            match session.complete_io(&mut self.socket) {
                Err(error) if error.kind() == ErrorKind::InvalidData => {
                    let advice = "check the host name, sslmode and sslrootcert";
                    return Err(Fault::error(FaultKind::Refused, format!("TLS failed: {error}; {advice}")));
                }
                result => result.map_err(lost)?,
            };
        }
        Ok(())
    }

    /// Returns a second handle on the socket, to wait on without holding the transport.
    pub(super) fn unblock(&self) -> io::Result<OwnedFd> {
        rustix::io::ioctl_fionbio(&self.socket, true)?;
        self.socket.as_fd().try_clone_to_owned()
    }

    /// Returns 0 if nothing has arrived.
    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let result = match &mut self.tls {
            None => self.socket.read(buffer),
            Some(tls) => loop {
                match tls.reader().read(buffer) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    result => break result,
                }
                if let Err(error) = tls.read_tls(&mut self.socket) {
                    break Err(error);
                }
                tls.process_new_packets().map_err(io::Error::other)?;
            },
        };
        match result {
            Ok(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "it closed the connection")),
            result => zero_if_blocked(result),
        }
    }

    /// Takes what it can from the front of `pending`. Returns whether all of it is on its way.
    pub fn write(&mut self, pending: &mut &[u8]) -> io::Result<bool> {
        loop {
            let written = match &mut self.tls {
                Some(tls) if tls.wants_write() => zero_if_blocked(tls.write_tls(&mut self.socket))?,
                _ if pending.is_empty() => return Ok(true),
                tls => {
                    let taken = match tls {
                        Some(tls) => tls.writer().write(pending)?,
                        None => zero_if_blocked(self.socket.write(pending))?,
                    };
                    *pending = &pending[taken..];
                    taken
                }
            };
            if written == 0 {
                return Ok(false);
            }
        }
    }
}

fn zero_if_blocked(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(0),
        result => result,
    }
}

fn connect_tcp(host: &str, port: u16, timeout: Duration) -> io::Result<TcpStream> {
    let mut attempt = Err(ErrorKind::AddrNotAvailable.into());
    for address in (host, port).to_socket_addrs()? {
        attempt = attempt.or_else(|_| TcpStream::connect_timeout(&address, timeout));
    }
    let socket = attempt?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(timeout))?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, KEEPALIVE_IDLE)?;
    sockopt::set_tcp_keepintvl(&socket, KEEPALIVE_INTERVAL)?;
    sockopt::set_tcp_keepcnt(&socket, 3)?;
    Ok(socket)
}
