/* The proxy daemon's settings, in the form that setting_list.h describes. */
#ifndef RP_CORE_DAEMON_SETTING_LIST_H
#define RP_CORE_DAEMON_SETTING_LIST_H

#define RP__DAEMON_SETTINGS(X)

/* The options of mpxyd.conf that mean something here. Its other options draw one notice. */
#define RP__DAEMON_ALIASES(X)

#endif
