//! The few system calls that have no safe wrapper.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};

use nix::libc::{self, c_int};
use nix::pty::Winsize;
use nix::unistd::{ForkResult, Pid};

static SIGPIPE_IGNORED: AtomicBool = AtomicBool::new(false);
static CLOSED_STREAMS: AtomicU8 = AtomicU8::new(0);

/// Before `main`, Rust ignores SIGPIPE and opens /dev/null on any closed standard stream. The job must inherit neither
/// change, so this function records the original state before Rust's runtime starts.
#[used]
// SAFETY: the section holds pointers to functions that the C library calls before `main`. This one
// needs nothing from Rust's runtime and cannot unwind.
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn record() {
        SIGPIPE_IGNORED.store(is_ignored(libc::SIGPIPE), Relaxed);
        for fd in 0..3 {
            // SAFETY: F_GETFD takes any number and touches no memory.
            if unsafe { libc::fcntl(fd, libc::F_GETFD) } < 0 {
                CLOSED_STREAMS.fetch_or(1 << fd, Relaxed);
            }
        }
    }
    record
};

pub fn sigpipe_was_ignored() -> bool {
    SIGPIPE_IGNORED.load(Relaxed)
}

/// Whether the standard stream `fd` was closed when the program started.
pub fn was_closed(fd: c_int) -> bool {
    CLOSED_STREAMS.load(Relaxed) & 1 << fd != 0
}

pub fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeroes are a valid `sigaction`, and without a new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Ignores the signal, or gives it its default action.
pub fn set_ignored(signal: c_int, ignored: bool) {
    // SAFETY: neither disposition runs any code.
    unsafe { libc::signal(signal, if ignored { libc::SIG_IGN } else { libc::SIG_DFL }) };
}

/// The signal is a number, since nix has no names for real-time signals. A target that has exited is ignored.
pub fn send_signal(target: Pid, signal: c_int) {
    // SAFETY: `kill` touches no memory.
    unsafe { libc::kill(target.as_raw(), signal) };
}

/// The argument to `kill` for the process group that `leader` leads.
pub fn process_group(leader: Pid) -> Pid {
    Pid::from_raw(-leader.as_raw())
}

pub fn is_pending(signal: c_int) -> bool {
    // SAFETY: all zeroes are a valid set, which the first call fills in and the second reads.
    unsafe {
        let mut set: libc::sigset_t = std::mem::zeroed();
        libc::sigpending(&mut set) == 0 && libc::sigismember(&set, signal) == 1
    }
}

/// Sets the signal that a file with O_ASYNC sends, and the process or group that receives it.
pub fn set_io_signal(file: impl AsFd, target: Pid, signal: c_int) -> nix::Result<()> {
    const F_SETSIG: c_int = 10;
    [(libc::F_SETOWN, target.as_raw()), (F_SETSIG, signal)].into_iter().try_for_each(|(command, value)| {
        // SAFETY: both commands take a number and touch no memory.
        nix::errno::Errno::result(unsafe { libc::fcntl(file.as_fd().as_raw_fd(), command, value) }).map(drop)
    })
}

/// Sets or stops an interval timer, and returns its previous value.
pub fn replace_timer(timer: c_int, new: Option<libc::itimerval>) -> libc::itimerval {
    // SAFETY: all zeroes are a stopped timer, and the call reads one `itimerval` and writes one.
    unsafe {
        let mut old: libc::itimerval = std::mem::zeroed();
        libc::syscall(libc::SYS_setitimer, timer, &new.unwrap_or(old), &mut old);
        old
    }
}

/// Performs the signal's default action now, although the signal is blocked. Returns if the process survives.
pub fn raise(signal: c_int) {
    set_ignored(signal, false);
    send_signal(Pid::this(), signal);
    // SAFETY: the set is initialised by `sigemptyset` and outlives the calls that read it.
    unsafe {
        let mut set: libc::sigset_t = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, signal);
        libc::sigprocmask(libc::SIG_UNBLOCK, &set, std::ptr::null_mut());
        libc::sigprocmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
    }
}

/// The caller must be single-threaded.
pub fn fork() -> nix::Result<ForkResult> {
    // SAFETY: with one thread no lock is held across the fork, so the child may run any code.
    unsafe { nix::unistd::fork() }
}

/// Makes `number` a copy of `file`. No `OwnedFd` may have that number.
pub fn replace_descriptor(number: RawFd, file: impl AsFd) {
    // SAFETY: `dup2` touches no memory, and the number stays open.
    unsafe { libc::dup2(file.as_fd().as_raw_fd(), number) };
}

/// Whether `fd` is write-only, and is not a pipe in packet mode (O_DIRECT).
pub fn is_plain_output(fd: RawFd) -> bool {
    // SAFETY: F_GETFL takes any number and touches no memory.
    unsafe { libc::fcntl(fd, libc::F_GETFL) & (libc::O_ACCMODE | libc::O_DIRECT) == libc::O_WRONLY }
}

/// Copies up to `length` bytes from one pipe to another, and leaves them in the first. Never blocks.
pub fn tee(from: impl AsFd, to: impl AsFd, length: usize) {
    // SAFETY: `tee` touches no memory of this process.
    unsafe { libc::tee(from.as_fd().as_raw_fd(), to.as_fd().as_raw_fd(), length, libc::SPLICE_F_NONBLOCK) };
}

pub fn window_size(terminal: impl AsFd) -> Option<Winsize> {
    let mut size = Winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: TIOCGWINSZ writes one `winsize`.
    (unsafe { libc::ioctl(terminal.as_fd().as_raw_fd(), libc::TIOCGWINSZ, &mut size) } == 0).then_some(size)
}

pub fn set_window_size(terminal: impl AsFd, size: &Winsize) {
    // SAFETY: TIOCSWINSZ reads one `winsize`.
    unsafe { libc::ioctl(terminal.as_fd().as_raw_fd(), libc::TIOCSWINSZ, size) };
}
