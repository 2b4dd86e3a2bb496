"""Where bytes live: files, buffers, file objects; and how a new file replaces an old one."""
