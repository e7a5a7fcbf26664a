"""Runs a command under a real seccomp filter that refuses memory policies, as Docker's default does."""

import ctypes
import errno
import os
import platform
import struct
import sys

# mbind, set_mempolicy, get_mempolicy, move_pages
REFUSED = {"x86_64": (237, 238, 239, 279), "aarch64": (235, 237, 236, 239)}
LOAD_NUMBER, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ALLOW, ERRNO = 0x7FFF0000, 0x00050000
PR_SET_NO_NEW_PRIVS, PR_SET_SECCOMP, FILTER_MODE = 38, 22, 2
PREFIX = [sys.executable, __file__]

if __name__ == "__main__":
    program = [(LOAD_NUMBER, 0, 0, 0)]
    for number in REFUSED[platform.machine()]:
        program += [(JUMP_IF_EQUAL, 0, 1, number), (RETURN, 0, 0, ERRNO | errno.EPERM)]
    program.append((RETURN, 0, 0, ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    prctl = ctypes.CDLL(None).prctl
    if prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or prctl(PR_SET_SECCOMP, FILTER_MODE, header, 0, 0):
        sys.exit("cannot install a seccomp filter")
    os.execv(sys.argv[1], sys.argv[1:])
