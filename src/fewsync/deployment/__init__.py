"""Runs a configuration at real sites, for `fewsync deploy`, `fewsync serve` and `fewsync join`.

A *study* is one configuration together with its sites. Its server runs the simulator's own rounds,
with the sites in place of an engine. Each site trains its one client on the simulator's engines.

    deploy.py, credentials.py   write a folder for the server and for each site
    study.py                    reads such a folder
    server.py, sites.py         the server's loop, and its view of the sites
    site.py, client.py          a site's answers, and its training
    secure_sum.py               the masks that hide a site's values in a sum
    superlink.py, supernode.py  carry the messages of `messages.py`, on Flower
"""
