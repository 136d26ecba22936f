# Makes, runs and removes one cluster. Arguments: the server's bin folder, and a folder to create.
#
# Reads a password's verifier, then ports until one can be bound, and answers each with "done" or "port taken".
# "halt" stops the server as a crash would, after which a port starts it again.
# Any other output explains an exit. "stop" or the end of the input ends the cluster.
#
# Every step runs in the foreground and is never interrupted, so cleaning up cannot race with one.
# An owner that dies during initdb is noticed when initdb has finished.

bin=$1
folder=$2
PATH=/usr/bin:/bin:$PATH
export PGDATA="$folder/data"

clean_up() {
    trap '' HUP INT TERM PIPE
    # An immediate shutdown skips the checkpoint but still frees the shared memory.
    "$bin/pg_ctl" stop --wait --mode=immediate >/dev/null 2>&1
    cd / && rm -rf "$folder"
}

fail() {
    tail -n 20 log
    exit 1
}

trap exit HUP INT TERM PIPE
umask 077
mkdir "$folder" || exit
trap clean_up EXIT
cd "$folder" || exit

read -r verifier || exit
printf '%s\n' "$verifier" >password
# Clients send the password itself. A SCRAM exchange would protect little on loopback, and take more round trips.
"$bin/initdb" --username=postgres --pwfile=password --auth=password --encoding=UTF8 --locale=C \
    --no-sync </dev/null >/dev/null 2>log || fail
rm password
printf '%s\n' \
    "listen_addresses = '127.0.0.1'" \
    "unix_socket_directories = ''" \
    "max_connections = 400" \
    "logging_collector = off" >>data/postgresql.conf || exit
echo done

while read -r port && [ "$port" != stop ]; do
    : >log
    if [ "$port" = halt ]; then
        "$bin/pg_ctl" stop --wait --silent --mode=immediate </dev/null >>log 2>&1
        echo done
    elif PGPORT=$port "$bin/pg_ctl" start --wait --silent </dev/null >>log 2>&1; then
        echo done
    elif grep -q 'could not bind' log; then
        echo port taken
    else
        fail
    fi
done
