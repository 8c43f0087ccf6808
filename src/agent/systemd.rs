//! The agent's side of systemd's protocols. See sd_notify(3), sd_watchdog_enabled(3) and sd_listen_fds(3).

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::{Arc, Once};
use std::time::Duration;

use sd_notify::NotifyState;

use super::shared::Shared;
use crate::export::web_config::{NOT_SERVING, WebConfig};

const NOTIFY_SOCKET: &str = "NOTIFY_SOCKET";
/// Short, because `systemctl start` waits for the first report.
const READY_POLL: Duration = Duration::from_millis(20);
/// How far the status line may lag behind.
const STATUS_INTERVAL: Duration = Duration::from_secs(2);

/// Takes the sockets of socket activation. There are none if they were meant for another process.
///
/// # Safety
///
/// Call this once, before the process opens any descriptor that it keeps.
pub unsafe fn take_activated_sockets() -> Result<Vec<OwnedFd>, String> {
    let numbers = sd_notify::listen_fds().map_err(|error| format!("cannot take the sockets in LISTEN_FDS: {error}"))?;
    // SAFETY: `listen_fds` has checked that each descriptor is open, and the caller ensures that it has no owner yet.
    Ok(numbers.map(|number| unsafe { OwnedFd::from_raw_fd(number) }).collect())
}

/// Tells systemd when the agent is ready, and then keeps the status line and the watchdog up to date.
///
/// The watchdog is pinged only while new reports arrive. This runs on the HTTP thread, so a hang there is detected too.
pub async fn report_state(shared: Arc<Shared>, web_config: WebConfig) {
    if std::env::var_os(NOTIFY_SOCKET).is_none() {
        return;
    }
    notify(&[NotifyState::Status("reading the node for the first time")]);
    while shared.report().is_none() {
        tokio::time::sleep(READY_POLL).await;
    }
    let mut last_status = status(&shared, &web_config);
    notify(&[NotifyState::Ready, NotifyState::Status(&last_status)]);

    let watchdog = sd_notify::watchdog_enabled().filter(|timeout| !timeout.is_zero());
    let interval = watchdog.map_or(STATUS_INTERVAL, |timeout| STATUS_INTERVAL.min(timeout / 8));
    let mut last_reported = None;
    loop {
        let latest = shared.report().map(|report| report.analysis.snapshot.time);
        if watchdog.is_some() && std::mem::replace(&mut last_reported, latest) != latest {
            notify(&[NotifyState::Watchdog]);
        }
        let status = status(&shared, &web_config);
        if status != last_status {
            notify(&[NotifyState::Status(&status)]);
            last_status = status;
        }
        tokio::time::sleep(interval).await;
    }
}

/// The line that `systemctl status` shows. Every user can read it, so it has no text from a file.
fn status(shared: &Shared, web_config: &WebConfig) -> String {
    let mut parts = vec![format!("watching the node; gc.mode is {}", shared.config().gc.mode)];
    if shared.health().config_error.is_some() {
        parts.push("the new config was refused".into());
    }
    if web_config.waits_for_certificate() {
        parts.push(NOT_SERVING.into());
    } else if shared.full_health().web_config_rejected {
        parts.push("the new web config was refused".into());
    }
    parts.join("; ")
}

/// Runs a reload that SIGHUP asked for, and tells systemd when it begins and ends. `Type=notify-reload` waits for both.
pub fn report_reload(shared: &Shared, reload: impl FnOnce()) {
    // The end of a reload is also `READY=1`, which must not be sent before the first report.
    if shared.report().is_none() {
        return reload();
    }
    let now = NotifyState::monotonic_usec_now();
    notify(&Vec::from_iter([NotifyState::Reloading].into_iter().chain(now)));
    reload();
    notify(&[NotifyState::Ready]);
}

pub fn report_stopping() {
    notify(&[NotifyState::Stopping, NotifyState::Status("")]);
}

fn notify(states: &[NotifyState]) {
    static WARNING: Once = Once::new();
    if let Err(error) = send(states) {
        WARNING.call_once(|| tracing::warn!("cannot notify systemd through {NOTIFY_SOCKET}: {error}"));
    }
}

/// `sd_notify::notify` cannot send to an abstract address.
fn send(states: &[NotifyState]) -> io::Result<()> {
    let Some(name) = std::env::var_os(NOTIFY_SOCKET) else { return Ok(()) };
    let address = match name.as_bytes() {
        [b'@', rest @ ..] => SocketAddr::from_abstract_name(rest)?,
        _ => SocketAddr::from_pathname(name)?,
    };
    let message: String = states.iter().map(|state| format!("{state}\n")).collect();
    UnixDatagram::unbound()?.send_to_addr(message.as_bytes(), &address).map(drop)
}
